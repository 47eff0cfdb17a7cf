#include "audit/measure.h"

#include "audit/scan.h"

void measure(struct measurement *measurements, size_t count, struct progress *progress)
{
    struct scan *scans = xcalloc(count, sizeof *scans);
    for (size_t i = 0; i < count; i++)
        scans[i].region = region_whole(measurements[i].entry->tensor);
    scan_tensors(scans, count, progress);
    for (size_t i = 0; i < count; i++) {
        measurements[i].stats = scans[i].own.stats;
        measurements[i].failure = scans[i].failure;
    }
    free(scans);
}
