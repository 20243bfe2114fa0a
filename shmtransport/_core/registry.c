/* The list of channels, its fork handlers, and the watcher thread. registry.h says why. */
#include "registry.h"

#include <pthread.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "wait.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static shmt_channel *channels;
static bool watcher_runs;

static void lock_channels(void) { pthread_mutex_lock(&lock); }
static void unlock_channels(void) { pthread_mutex_unlock(&lock); }

void shmt_close_descriptor(int *descriptor) {
    if (*descriptor >= 0) close(*descriptor);
    *descriptor = -1;
}

static void close_descriptors(shmt_channel *channel) {
    shmt_close_descriptor(&channel->epoll_fd);
    shmt_close_descriptor(&channel->wakeup_fd);
    shmt_close_descriptor(&channel->socket);
    shmt_pool_clear(&channel->pool);
}

static void close_in_child(void) {
    for (shmt_channel *channel = channels; channel; channel = channel->next) {
        channel->forked = true;
        close_descriptors(channel);
    }
    channels = NULL;
    watcher_runs = false;
    unlock_channels();
}

__attribute__((constructor)) static void handle_forks(void) {
    pthread_atfork(lock_channels, unlock_channels, close_in_child);
}

void shmt_register(shmt_channel *channel) {
    lock_channels();
    channel->next = channels;
    if (channels) channels->previous = channel;
    channels = channel;
    unlock_channels();
}

void shmt_unregister(shmt_channel *channel) {
    if (channel->forked) return;
    lock_channels();
    *(channel->previous ? &channel->previous->next : &channels) = channel->next;
    if (channel->next) channel->next->previous = channel->previous;
    close_descriptors(channel);
    unlock_channels();
}

/* The thread exits when nothing is left to watch, and `shmt_watch` starts another. */
static void *run_watcher(void *unused) {
    (void)unused;
    struct timespec interval = shmt_timespec(SHMT_CHECK_INTERVAL);
    for (bool needed = true; needed;) {
        nanosleep(&interval, NULL);
        needed = false;
        lock_channels();
        for (shmt_channel *channel = channels; channel; channel = channel->next) {
            if (channel->watched && channel->ops->peer_is_gone(channel)) {
                shutdown(channel->socket, SHUT_RDWR);
                channel->watched = false;
            }
            needed |= channel->watched;
        }
        watcher_runs = needed;
        unlock_channels();
    }
    return NULL;
}

int shmt_watch(shmt_channel *channel) {
    lock_channels();
    int error = watcher_runs ? 0 : shmt_start_thread("shmt-watch", run_watcher, NULL);
    if (!error) channel->watched = watcher_runs = true;
    unlock_channels();
    return error;
}
