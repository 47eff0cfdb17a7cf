/* A config is edited as text, since Python writes numbers into it that a JSON library would refuse or respell. */
#include "export/hf_assets.h"

#define SPACES " \t\r\n"

/* Returns the end of the string that starts here. */
static const char *skip_string(const char *at)
{
    for (at++; *at && *at != '"'; at++)
        at += *at == '\\' && at[1];
    return at + (*at != '\0');
}

/* Returns the comma or the closing bracket after the value that starts here. */
static const char *skip_value(const char *at)
{
    for (int depth = 0; *at && (depth > 0 || !strchr(",}]", *at)); at = *at == '"' ? skip_string(at) : at + 1)
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
    return at;
}

/* A member goes with the comma after it, or with the one before it if it is the last. */
static const char *drop_member(struct buffer *out, const char *value)
{
    const char *end = skip_value(value);
    if (*end == ',')
        return end + 1 + strspn(end + 1, SPACES);
    while (out->length && strchr(SPACES ",", out->data[out->length - 1]))
        out->length--;
    while (strchr(SPACES, end[-1]))
        end--;
    return end;
}

/* The configs of a model's parts are nested in its own, and each has a dtype. */
void hf_edit_config(struct buffer *out, const char *text, const char *dtype, bool unquantized)
{
    while (*text) {
        const char *end = *text == '"' ? skip_string(text) : text + 1, *colon = end + strspn(end, SPACES);
        const char *value = *text == '"' && *colon == ':' ? colon + 1 + strspn(colon + 1, SPACES) : NULL;
        bool is_quantization = value && text_after(text, "\"quantization_config\"");
        bool is_dtype = value && (text_after(text, "\"dtype\"") || text_after(text, "\"torch_dtype\"")) &&
                        (text_after(value, "\"float") || text_after(value, "\"bfloat"));
        if (is_quantization && unquantized) {
            text = drop_member(out, value);
            continue;
        }
        end = is_quantization ? skip_value(value) : is_dtype && dtype ? value : end;
        buffer_add(out, text, (size_t)(end - text));
        text = end;
        if (is_dtype && dtype) {
            buffer_printf(out, "\"%s\"", dtype);
            text = skip_string(value);
        }
    }
}
