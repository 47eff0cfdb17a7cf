#include "base/table.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"

static void add_cell(struct table *table)
{
    vec_push(&table->cells, arena_strndup(&table->arena, buffer_text(&table->cell), table->cell.length));
    table->cell.length = 0;
}

void table_text(struct table *table, const char *text, const char *also)
{
    text_escape(&table->cell, text ? text : "", also);
    add_cell(table);
}

void table_int(struct table *table, int64_t number)
{
    buffer_int(&table->cell, number);
    add_cell(table);
}

void table_ints(struct table *table, const int64_t *numbers, int count)
{
    buffer_ints(&table->cell, numbers, count);
    add_cell(table);
}

void table_index(struct table *table, int64_t number)
{
    if (number < 0)
        table_text(table, NULL, "");
    else
        table_int(table, number);
}

void table_real(struct table *table, double number)
{
    buffer_double(&table->cell, isnan(number) ? NAN : number);
    add_cell(table);
}

static void write_json_rows(const struct table *table, struct buffer *out)
{
    struct buffer *keys = xcalloc(table->width, sizeof *keys); /* what comes before each cell of a row */
    for (size_t column = 0; column < table->width; column++) {
        buffer_puts(&keys[column], column ? ", " : "\n  {");
        json_write_string(&keys[column], table->columns[column].name);
        buffer_puts(&keys[column], ": ");
    }
    buffer_fill(out, '[', !table->drained);
    for (size_t first = 0; first < table->cells.count; first += table->width) {
        buffer_fill(out, ',', first || table->drained);
        for (size_t column = 0; column < table->width; column++) {
            const char *cell = table->cells.at[first + column];
            buffer_add(out, keys[column].data, keys[column].length);
            if (table->columns[column].type == COLUMN_TEXT)
                json_write_string(out, cell);
            else
                buffer_puts(out, !*cell || strchr(cell, 'n') ? "null" : cell);
        }
        buffer_char(out, '}');
    }
    for (size_t column = 0; column < table->width; column++)
        buffer_free(&keys[column]);
    free(keys);
}

/* The header is row 0. On a terminal, six digits of a real are enough. */
static const char *cell_at(const struct table *table, size_t i, enum table_style style, char rounded[32])
{
    const char *cell = i < table->width ? table->columns[i].name : table->cells.at[i - table->width];
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a table has columns */
    if (style != TABLE_ALIGNED || i < table->width || table->columns[i % table->width].type != COLUMN_NUMBER ||
        !strchr(cell, '.'))
        return cell;
    snprintf(rounded, 32, "%.6g", strtod(cell, NULL));
    return rounded;
}

static size_t characters(const char *text)
{
    size_t count = 0;
    for (; *text; text++)
        count += (*text & 0xc0) != 0x80;
    return count;
}

static bool is_number(const char *text)
{
    char *end;
    (void)strtod(text, &end);
    return !*end;
}

/* Readers of TSV take a leading quote as the start of a quoted field, and spreadsheets take =, +, - or @ as the start
 * of a formula. Such a character is percent-encoded, unless the cell is just a number or a dash. */
static void write_tsv_cell(struct buffer *out, const char *cell)
{
    size_t spaces = strspn(cell, " ");
    char first = cell[spaces];
    if (first && strchr("\"=+-@", first) && !text_is(cell, "-") && !is_number(cell)) {
        buffer_printf(out, "%.*s%%%02X", (int)spaces, cell, first);
        cell += spaces + 1;
    }
    buffer_puts(out, cell);
}

void table_write(const struct table *table, enum table_style style, struct buffer *out)
{
    if (style == TABLE_JSON) {
        write_json_rows(table, out);
        buffer_puts(out, table->cells.count || table->drained ? "\n]\n" : "]\n");
        return;
    }
    size_t *widths = xcalloc(table->width, sizeof *widths), total = table->cells.count + table->width;
    char rounded[32];
    for (size_t i = 0; style == TABLE_ALIGNED && i < total; i++) {
        size_t length = characters(cell_at(table, i, style, rounded));
        widths[i % table->width] = length > widths[i % table->width] ? length : widths[i % table->width];
    }
    for (size_t i = table->drained ? table->width : 0; i < total; i++) {
        size_t column = i % table->width;
        const char *cell = cell_at(table, i, style, rounded);
        size_t padding = style == TABLE_ALIGNED ? widths[column] - characters(cell) : 0;
        bool right = table->columns[column].type == COLUMN_NUMBER, last = column + 1 == table->width;
        buffer_fill(out, ' ', right ? padding : 0);
        if (style == TABLE_TSV)
            write_tsv_cell(out, cell);
        else
            buffer_puts(out, cell);
        buffer_fill(out, ' ', right || last ? 0 : padding);
        buffer_puts(out, last ? "\n" : style == TABLE_TSV ? "\t" : "  ");
    }
    free(widths);
}

void table_drain(struct table *table, enum table_style style, struct buffer *out)
{
    if (!table->cells.count)
        return;
    if (style == TABLE_JSON)
        write_json_rows(table, out);
    else
        table_write(table, TABLE_TSV, out);
    table->drained += table->cells.count;
    table_free(table);
}

void table_free(struct table *table)
{
    vec_free(&table->cells);
    buffer_free(&table->cell);
    arena_free(&table->arena);
}
