/* Each function walks memory in order, knowing nothing of strides. */

void scale(const float *x, float *out, long count, double factor) {
    for (long i = 0; i < count; i++) out[i] = x[i] * factor;
}

/* If `out` overlaps `x`, later elements see the earlier writes. */
void add_into(const float *x, float *out, long count) {
    for (long i = 0; i < count; i++) out[i] += x[i];
}
