# A laptop with no card, which takes a little work and stays cool.
#   gpupool worker --config examples/laptop.yaml
name: 旧笔记本
region: home

server:
  timeout: 60

gpu:
  max_memory_gb: 3 # of RAM

supported_types: [llm]

engines:
  llm:
    model_id: HuggingFaceTB/SmolLM2-360M-Instruct
    threads: 2

load_control:
  acceptance_rate: 0.5
  max_concurrent_jobs: 2
  cooldown_seconds: 10

heartbeat_interval: 60
poll_interval: 5
