"""How long it takes to capture and plan large models for large clusters: `python -m benchmarks.planning`.

The models are built on the meta device, so this needs no weights and no GPU. Step times are predictions.
"""

import argparse
import os
import resource
import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw

SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
}


def mixed_cluster(gpus: int) -> sw.Cluster:
    """Hosts of eight GPUs: half with 80 GiB each, and half slower, with 32 GiB."""
    kinds = [
        ("new", "312 TFLOP/s", "80 GiB", "2 TB/s", "300 GB/s"),
        ("old", "125 TFLOP/s", "32 GiB", "900 GB/s", "150 GB/s"),
    ]
    hosts = [
        {
            "name": name,
            "count": gpus // 16,
            "devices": 8,
            "flops": flops,
            "memory": memory,
            "memory_bandwidth": bandwidth,
            "link": {"bandwidth": link, "latency": "5 us"},
        }
        for name, flops, memory, bandwidth, link in kinds
    ]
    return sw.Cluster.from_dict({"hosts": hosts, "network": {"bandwidth": "400 Gbit/s", "latency": "20 us"}})


def train_step(model, optimizer, tokens):
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="Llama 3's sizes")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--gpus", type=int, default=64, help="a multiple of 16")
    parser.add_argument("--batch", type=int, help="sequences in a step; by default two for each GPU")
    parser.add_argument("--seq", type=int, default=2048)
    parser.add_argument("--explain", action="store_true")
    options = parser.parse_args()

    shape = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_key_value_heads=8, **shape)).bfloat16()
        tokens = torch.zeros(options.batch or 2 * options.gpus, options.seq, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    step = sw.parallelize(train_step, cluster=mixed_cluster(options.gpus))

    with tempfile.TemporaryDirectory() as empty:
        os.environ["SHARDWRIGHT_CACHE"] = empty
        started, busy = time.perf_counter(), time.process_time()
        plan = step.lower(model, optimizer, tokens).plan
        seconds, busy = time.perf_counter() - started, time.process_time() - busy

    report = plan.report
    print(plan.explain() if options.explain else plan)
    print(f"\n{sum(p.numel() for p in model.parameters()) / 1e9:.1f}B parameters, {options.gpus} GPUs")
    print(f"capture and plan  {seconds:6.1f} s  ({busy:.1f} s of processor time)")
    print(f"  capture         {seconds - report.planning_seconds:6.1f} s")
    print(f"  plan            {report.planning_seconds:6.1f} s")
    print(f"    in the solver {report.solver_seconds:6.1f} s")
    print(f"peak memory       {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:6.2f} GiB")


if __name__ == "__main__":
    main()
