/* Work that makes no system call. Each line is a sample: a name and a figure. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define QUANTA 5000 /* each is about a tenth of a millisecond of arithmetic */
#define STEPS 30000
#define NUMBERS (8 << 20) /* in each of three arrays, which together outgrow most caches */
#define PASSES 4

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Noise is the time that equal pieces of work take beyond the quickest of them. */
static void compute(void)
{
    static volatile double kept = 1;
    double start = now(), last = start, least = 1e9;
    for (int quantum = 0; quantum < QUANTA; quantum++) {
        double value = kept;
        for (int step = 0; step < STEPS; step++)
            value = value * 0.999 + 0.01;
        kept = value;
        double end = now();
        least = end - last < least ? end - last : least;
        last = end;
    }
    printf("compute %g\n", 2e-6 * QUANTA * STEPS / (last - start));
    printf("noise %g\n", 100 * ((last - start) / (QUANTA * least) - 1));
}

static double triad(double *sum, const double *one, const double *other, int passes)
{
    double start = now();
    for (int pass = 0; pass < passes; pass++)
        for (int i = 0; i < NUMBERS; i++)
            sum[i] = one[i] + (pass + 2) * other[i];
    return 3e-6 * sizeof *sum * NUMBERS * passes / (now() - start);
}

int main(int argc, char **argv)
{
    double *arrays = malloc(3 * sizeof *arrays * NUMBERS);
    if (!arrays || argc < 2)
        return 1;
    for (int i = 0; i < 3 * NUMBERS; i++)
        arrays[i] = 1;
    for (int sample = 0; sample < atoi(argv[1]); sample++) {
        compute();
        printf("memory %g\n", triad(arrays, arrays + NUMBERS, arrays + 2 * NUMBERS, PASSES));
    }
    return arrays[argc] != PASSES + 2;
}
