/* The vector types of one variant, which first defines VECTOR_BYTES and TARGET. */
#ifndef SHMT_VECTORS_H
#define SHMT_VECTORS_H

#include <stdint.h>

#define INLINE TARGET __attribute__((always_inline)) static inline
#define VECTOR __attribute__((vector_size(VECTOR_BYTES)))

typedef double f64 VECTOR;
typedef float f32 VECTOR;
typedef int8_t i8 VECTOR;
typedef int16_t i16 VECTOR;
typedef int32_t i32 VECTOR;
typedef int64_t i64 VECTOR;
typedef uint8_t u8 VECTOR;
typedef uint16_t u16 VECTOR;
typedef uint32_t u32 VECTOR;
typedef uint64_t u64 VECTOR;

/* Bytes as they are in memory. */
typedef u32 raw;

/* A vector of halves, widened. Which half goes where is up to the conversions. */
typedef struct {
    f32 first, second;
} pair;

/* `mask` is the result of a comparison. */
#define CHOOSE(mask, yes, no) (((raw)(mask) & (raw)(yes)) | (~(raw)(mask) & (raw)(no)))
#define WITH_FULL_NANS(value) ((raw)(value) | (raw)((value) != (value)))

#endif
