/* Listen to a stream with resemblyzer's pretrained LSTM, without Python.
 *
 *     rnnl export resemblyzer/pretrained.pt speaker
 *     cc speaker.c speaker.o -o speaker
 *     ./speaker < frames
 *
 * The frames are 40 floats of mel power each, as speakers.py makes them. The program prints the last layer's state,
 * from which that script makes a voice's vector.
 */
#include <stdio.h>
#include <stdlib.h>

#include "speaker.h"

enum { BANDS = 40, LAYERS = 3, UNITS = 256, CHUNK = 12 };

static float x[CHUNK][BANDS], y[CHUNK][UNITS], h[LAYERS][UNITS], c[LAYERS][UNITS];

int main(void) {
    size_t size = speaker_context_size(CHUNK, 1), steps;
    void *context = malloc(size);
    speaker_tensors tensors = {&x[0][0], &y[0][0], &h[0][0], &c[0][0], NULL};
    int status = speaker_init(context, size, CHUNK, 1);

    /* Each call goes on from the state that the last one left. */
    while (!status && (steps = fread(x, sizeof x[0], CHUNK, stdin)) > 0)
        status = speaker_run(context, (int64_t)steps, 1, &tensors);
    if (status) {
        fprintf(stderr, "speaker: %s\n", speaker_error(status));
        return 1;
    }
    fprintf(stderr, "ran on %s\n", speaker_isa(context));
    for (int unit = 0; unit < UNITS; unit++)
        printf("%.9g\n", h[LAYERS - 1][unit]);
    free(context);
    return 0;
}
