/* Classifies samples with an exported network, and checks their certificates.
 *
 *     cc -std=c99 -O2 -I. check_samples.c -o check     (beside net.c)
 *     ./check linf 26 < samples.txt                    (or: shift 1)
 *
 * A sample is its label and then NET_SAMPLE whole numbers. For each, a line gives the class, 1 if the label is
 * certified or else 0, and the logits.
 */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.c"

int main(int argc, char **argv)
{
    static int32_t sample[NET_SAMPLE];
    int64_t logits[NET_CLASSES];
    int (*certified)(const int32_t[NET_SAMPLE], int32_t, int) = NULL;
    int label;

    if (argc == 3 && !strcmp(argv[1], "linf"))
        certified = net_certify_linf;
#if NET_EVENTS
    if (argc == 3 && !strcmp(argv[1], "shift"))
        certified = net_certify_shift;
#endif
    if (!certified) {
        fputs("Give linf and a number of levels or, for events, shift and a number of frames.\n", stderr);
        return 2;
    }
    while (scanf("%d", &label) == 1) {
        int read = 0, found = -1;
        while (read < NET_SAMPLE && scanf("%" SCNd32, &sample[read]) == 1)
            read++;
        if (read < NET_SAMPLE || (found = net_classify(sample, logits)) < 0) {
            fputs("A sample is cut short, or lies outside the network's range.\n", stderr);
            return 2;
        }
        printf("%d %d", found, certified(sample, atoi(argv[2]), label));
        for (int c = 0; c < NET_CLASSES; c++)
            printf(" %" PRId64, logits[c]);
        putchar('\n');
    }
    return 0;
}
