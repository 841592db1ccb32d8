# A machine with two models, which programs on it can also call without the server.
# Put GPU_DIRECT_API_KEY in .env, and run:
#   gpupool up --config examples/direct.yaml
name: lab

direct:
  enabled: true
  port: 8080
  # For other machines, listen on the network, and say how they reach it:
  # host: 0.0.0.0
  # public_url: http://lab.example.com:8080

engines:
  llm:
    - model_id: Qwen/Qwen2.5-7B-Instruct
      alias: large
      quantization: int4
      context: 16384
    - model_id: Qwen/Qwen2.5-0.5B-Instruct
      alias: small
      max_new_tokens: 512
      temperature: 0.2
