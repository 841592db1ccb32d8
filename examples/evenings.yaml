# A desktop that its owner games on, lent only from late evening to morning.
#   gpupool worker --config examples/evenings.yaml
name: living-room
region: europe-west
country: NO
city: Bergen
timezone: Europe/Oslo

gpu:
  max_memory_gb: 6

storage:
  max_gb: 20

engines:
  llm:
    model_id: Qwen/Qwen2.5-1.5B-Instruct
    idle_unload_seconds: 900

load_control:
  working_hours_start: "23:30"
  working_hours_end: 7
  max_jobs_per_hour: 2000
  yield_to: [blender, obs64.exe]
  yield_when_busy: true
