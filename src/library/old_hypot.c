/* hypot() has a new symbol version in glibc 2.35, and it alone would keep the wheel off systems with 2.34, such as
 * RHEL 9. With --wrap=hypot, the same number comes from cabs(), which has kept its version. */
#include <complex.h>

double __wrap_hypot(double x, double y);

__attribute__((used)) double __wrap_hypot(double x, double y)
{
    return cabs(__builtin_complex(x, y));
}
