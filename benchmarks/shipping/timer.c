/* Times an export named "model". Its arguments are T, N and the floats of x, y and a state; x is on standard input. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int count, char **words) {
    static double times[1 << 20];
    long steps = atol(words[1]), batch = atol(words[2]), inputs = atol(words[3]), outputs = atol(words[4]), calls = 0;
    size_t size = model_context_size(steps, batch);
    void *context = malloc(size);
    float *x = calloc(inputs, 4);
    model_tensors tensors = {x, calloc(outputs, 4), calloc(atol(words[5]), 4)};
#ifdef HAS_C
    tensors.c = calloc(atol(words[5]), 4);
#endif
    if (count != 6 || fread(x, 4, inputs, stdin) != (size_t)inputs || model_init(context, size, steps, batch)) return 1;
    if (model_run(context, steps, batch, &tensors)) return 1;
    fwrite(tensors.y, 4, outputs, stdout);
    for (double begin = now(), last = begin; calls < 1 << 20 && (last - begin < 0.15 || calls < 3); calls++) {
        model_run(context, steps, batch, &tensors);
        times[calls] = now() - last;
        last += times[calls];
    }
    qsort(times, calls, sizeof *times, by_value);
    fprintf(stderr, "%g\n", times[calls / 2]);
    return 0;
}
