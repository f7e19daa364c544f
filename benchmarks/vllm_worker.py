"""Runs under vLLM's own Python: reads a list of prompts from each line, and computes one token for each."""

import json
import os
import sys

if __name__ == "__main__":
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "3")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    from vllm import LLM, SamplingParams

    engine = LLM(
        sys.argv[1],
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=4096,
        enable_prefix_caching=True,
        language_model_only=True,
    )
    one_token = SamplingParams(max_tokens=1, temperature=0, logprobs=20, detokenize=False)
    for line in sys.stdin:
        engine.generate([{"prompt_token_ids": ids} for ids in json.loads(line)], one_token, use_tqdm=False)
        print("\nanswered", flush=True)
