"""The RPC tests that do not simply pass on stock PyTorch. No other may be retried or skipped."""

MIN_TESTS = 362  # every supported version of torch has at least this many
CRASHED = "a process crashed"  # a failure with this in its message is never retried

FLAKY = (
    "test_ddp_comparison_uneven_inputs",  # sometimes hangs
)
MAX_RETRIES = 2

# This allows `init_rpc` half a second, which even stock PyTorch exceeds while other tests run.
RUN_ALONE = ("test_set_and_get_default_rpc_timeout",)

SKIPPED_BY_PYTORCH = (
    "test_dynamic_rpc_existing_rank_can_communicate_with_new_rank_cuda",  # needs two GPUs
    "test_profiler_rpc_key_names",  # turned off on Linux
)
