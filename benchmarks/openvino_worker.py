"""Runs under a Python that has openvino-genai. A line in is [prompts, tokens]; a line out, seconds."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.enable_prefix_caching = 2, False
settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}
batching = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", settings)
for line in sys.stdin:
    prompts, tokens = json.loads(line)
    config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
    inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    began = time.perf_counter()
    results = batching.generate(inputs, [config] * len(prompts))
    assert all(len(result.m_generation_ids[0]) == tokens for result in results)
    print(time.perf_counter() - began, flush=True)
