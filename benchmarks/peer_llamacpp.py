"""Serve a GGUF file with llama.cpp. This runs in xllamacpp's environment, not in gpupool's."""

import argparse
import threading

import xllamacpp  # type: ignore[import-not-found]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gguf")
for flag in ("--port", "--threads", "--slots", "--context"):
    parser.add_argument(flag, type=int, required=True)
parser.add_argument("--unified", action="store_true", help="one KV cache for all slots")
parser.add_argument("--no-flash", action="store_true", help="plain attention")
args = parser.parse_args()

params = xllamacpp.CommonParams()
params.model.path = args.gguf
params.hostnames = ["127.0.0.1"]
params.port = args.port
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = args.threads
params.n_parallel = args.slots
params.n_ctx = args.context * args.slots
params.n_threads_http = args.slots + 4
params.kv_unified = args.unified
if args.no_flash:
    params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
server = xllamacpp.Server(params)  # serves from its own threads
threading.Event().wait()
