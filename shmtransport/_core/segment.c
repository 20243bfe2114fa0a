#include "segment.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* Counts forks. In a child the mapping is gone, and its address may hold something else. */
static unsigned long generation;

static void count_fork(void) { generation++; }

__attribute__((constructor)) static void handle_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

int shmt_segment_map(shmt_segment *segment, int descriptor, size_t size, size_t life_offset) {
    size_t page = (size_t)getpagesize();
    int access = PROT_READ | PROT_WRITE;
    /* One private page comes first, for the life word's list entry. */
    char *region = mmap(NULL, page + size, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) return errno;

    char *base = region + page;
    shmt_life *life = (shmt_life *)(base + life_offset);
    int error;
    if (mmap(base, size, access, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED ||
        madvise(region, page + size, MADV_DONTFORK))
        error = errno;
    else
        error = shmt_life_hold(life);

    if (error)
        munmap(region, page + size);
    else
        *segment = (shmt_segment){base, size, life, generation};
    return error;
}

void shmt_segment_unmap(shmt_segment *segment) {
    if (segment->base && segment->generation == generation) {
        size_t page = (size_t)getpagesize();
        shmt_life_release(segment->life);
        munmap(segment->base - page, page + segment->size);
    }
    segment->base = NULL;
}
