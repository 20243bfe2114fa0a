"""Generates text with vLLM's whole engine on two workers. Prints a report."""

import json
import sys

from vllm import LLM, SamplingParams
from vllm.distributed import get_tp_group


class Extension:
    def queue_class(self):
        return type(get_tp_group().mq_broadcaster).__module__.partition(".")[0]


if __name__ == "__main__":
    engine = LLM(
        sys.argv[1],
        tensor_parallel_size=2,
        dtype="float32",
        enforce_eager=True,
        max_model_len=64,
        max_num_seqs=2,
        kv_cache_memory_bytes=64 << 20,
        worker_extension_cls="generate.Extension",
    )
    prompts = ["The capital of France is", "Shared memory is", "One, two, three,"]
    outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=8))
    texts = [each.outputs[0].text for each in outputs]
    print("report:", json.dumps({"texts": texts, "queues": engine.collective_rpc("queue_class")}))
