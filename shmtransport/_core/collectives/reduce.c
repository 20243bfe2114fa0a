/* The two ways to reduce. Both combine the members in order, so they give the same bits. */
#include <string.h>

#include "steps.h"

typedef struct {
    shmt_workspace *workspace;
    shmt_kernel kernel;
    size_t offset; /* of the payload in a bank */
    size_t cell;   /* the bytes of one slice that a round takes */
    size_t turn;

    const shmt_span *slices; /* the inputs, by the member that reduces them */
    char *output;            /* of this member's slice; NULL if it does not want it */
    bool shares, gathers;    /* results: its own with the others, and theirs into the slices */
} reduction;

/* Small messages: each member copies all of its buffer in, and reduces everything. One step. */
static shmt_outcome reduce_whole(shmt_workspace *self, shmt_span buffer, shmt_kernel kernel,
                                 int root) {
    bool wanted = root == SHMT_EVERYONE || root == (int)self->me;
    bool needed = self->count > 1 && root != (int)self->me;
    /* What fits comes in the cache line of the stamp. */
    size_t offset = buffer.length <= SHMT_LINE - sizeof(shmt_bank) ? sizeof(shmt_bank) : SHMT_LINE;
    size_t room = self->bank_bytes - offset, done = 0;
    const char *inputs[self->count];
    do {
        size_t length = shmt_within(buffer.length, done, room);
        if (needed && length) memcpy(shmt_bank_to_fill(self) + offset, buffer.data + done, length);
        shmt_outcome outcome = done ? shmt_take_step(self) : shmt_agree(self);
        if (outcome != SHMT_DONE) return outcome;
        if (wanted && length) {
            for (unsigned member = 0; member < self->count; member++)
                inputs[member] = shmt_filled_bank(self, member) + offset;
            inputs[self->me] = buffer.data + done;
            shmt_operands operands = {buffer.data + done, NULL, inputs, self->count, self->count};
            shmt_combine(kernel, &operands, 0, length);
        }
        done += length;
    } while (done < buffer.length);
    shmt_count_moved(self, buffer.length * (needed + wanted * (self->count - 1)));
    return SHMT_DONE;
}

/* Large messages: each member reduces one slice. A bank has a cell for each member, which holds
 * input for that member; the owner's cell holds its result. Three rounds are under way at once,
 * so a round costs one step. */

static char *cell_in(const reduction *work, char *bank, unsigned member) {
    return bank + work->offset + member * work->cell;
}

/* Of the cell's bytes from `start` to `end`, how many the member's slice has in that round. */
static size_t share_of(const reduction *work, unsigned member, size_t round, size_t start,
                       size_t end) {
    return shmt_within(work->slices[member].length, round * work->cell + start, end - start);
}

static void copy_in(const reduction *work, size_t round, size_t start, size_t end) {
    shmt_workspace *self = work->workspace;
    for (unsigned member = 0; member < self->count; member++) {
        size_t length = share_of(work, member, round, start, end);
        if (member != self->me && length)
            memcpy(cell_in(work, shmt_bank_to_fill(self), member) + start,
                   work->slices[member].data + round * work->cell + start, length);
    }
}

static void reduce_slice(const reduction *work, size_t round, size_t start, size_t end) {
    shmt_workspace *self = work->workspace;
    size_t length = share_of(work, self->me, round, start, end);
    if (!length) return;
    const char *inputs[self->count];
    for (unsigned member = 0; member < self->count; member++)
        inputs[member] = cell_in(work, shmt_filled_bank(self, member), self->me);
    inputs[self->me] = work->slices[self->me].data + round * work->cell;
    char *shared = work->shares ? cell_in(work, shmt_bank_to_fill(self), self->me) : NULL;
    shmt_operands operands = {shared, NULL, inputs, self->count, self->count};
    if (work->output) operands.output = work->output + round * work->cell, operands.mirror = shared;
    shmt_combine(work->kernel, &operands, start, start + length);
}

static void copy_out(const reduction *work, size_t round, size_t start, size_t end) {
    shmt_workspace *self = work->workspace;
    for (unsigned member = 0; member < self->count; member++) {
        size_t length = share_of(work, member, round, start, end);
        if (member != self->me && length)
            memcpy(work->slices[member].data + round * work->cell + start,
                   cell_in(work, shmt_filled_bank(self, member), member) + start, length);
    }
}

/* No byte of a cell depends on another, so threads can share a turn out. */
static void take_turn(void *subject, size_t start, size_t end) {
    const reduction *work = subject;
    if (work->turn >= 2 && work->gathers) copy_out(work, work->turn - 2, start, end);
    if (work->turn >= 1) reduce_slice(work, work->turn - 1, start, end);
    copy_in(work, work->turn, start, end);
}

static shmt_outcome reduce_slices(reduction *work, bool results_travel) {
    shmt_workspace *self = work->workspace;
    size_t longest = 0, total = 0, own = work->slices[self->me].length;
    for (unsigned member = 0; member < self->count; member++) {
        total += work->slices[member].length;
        if (longest < work->slices[member].length) longest = work->slices[member].length;
    }
    shmt_expect_work(self, total);

    work->offset = shmt_payload_offset(shmt_asked(self, self->me)->kind, self->count);
    size_t room = (self->bank_bytes - work->offset) / self->count;
    work->cell = room - room % (room < SHMT_LINE ? sizeof(uint64_t) : SHMT_LINE);
    size_t steps = (longest ? (longest - 1) / work->cell + 1 : 1) + results_travel;
    for (work->turn = 0;; work->turn++) {
        shmt_crew_run(&self->crew, take_turn, work, shmt_least(longest, work->cell), self->count);
        if (work->turn == steps) break;
        shmt_outcome outcome = work->turn ? shmt_take_step(self) : shmt_agree(self);
        if (outcome != SHMT_DONE) return outcome;
    }
    shmt_count_moved(self,
                     (total - own) * (1 + work->gathers) + own * (self->count - 1 + work->shares));
    return SHMT_DONE;
}

shmt_outcome shmt_reduce(shmt_workspace *self, shmt_span buffer, shmt_op op, shmt_dtype dtype,
                         int root) {
    if (!shmt_begin_call(self)) return SHMT_ENDED;
    bool sliced = buffer.length && buffer.length >= self->options.sliced_from;
    *shmt_asked(self, self->me) =
        (shmt_call){.kind = sliced ? SHMT_REDUCE_SLICED : SHMT_REDUCE_WHOLE,
                    .op = op,
                    .dtype = dtype,
                    .root = root,
                    .bytes = buffer.length};
    shmt_kernel kernel = shmt_find_kernel(op, dtype);
    if (!sliced) {
        shmt_expect_work(self, buffer.length);
        return reduce_whole(self, buffer, kernel, root);
    }
    shmt_span slices[self->count];
    size_t slice_bytes = shmt_whole_lines((buffer.length - 1) / self->count + 1);
    for (unsigned member = 0; member < self->count; member++) {
        size_t start = shmt_least(member * slice_bytes, buffer.length);
        slices[member] =
            (shmt_span){buffer.data + start, shmt_within(buffer.length, start, slice_bytes)};
    }
    bool wanted = root == SHMT_EVERYONE || root == (int)self->me;
    reduction work = {.workspace = self,
                      .kernel = kernel,
                      .slices = slices,
                      .output = wanted ? slices[self->me].data : NULL,
                      .shares = self->count > 1 && root != (int)self->me,
                      .gathers = wanted};
    return reduce_slices(&work, true);
}

shmt_outcome shmt_reduce_scatter(shmt_workspace *self, shmt_span output, const shmt_span *inputs,
                                 shmt_op op, shmt_dtype dtype) {
    if (!shmt_begin_call(self)) return SHMT_ENDED;
    shmt_call *call = shmt_asked(self, self->me);
    *call =
        (shmt_call){.kind = SHMT_REDUCE_SCATTER, .op = op, .dtype = dtype, .bytes = output.length};
    uint64_t *lengths = shmt_details_of(call);
    for (unsigned member = 0; member < self->count; member++)
        lengths[member] = inputs[member].length;
    reduction work = {.workspace = self,
                      .kernel = shmt_find_kernel(op, dtype),
                      .slices = inputs,
                      .output = output.data};
    return reduce_slices(&work, false);
}
