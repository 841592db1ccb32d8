# Two replicas of the server behind nginx, on PostgreSQL and NATS. docs/docker.md says what .env must hold.
name: gpupool

x-replica: &replica
  image: gpupool-server
  build:
    context: ..
    dockerfile: docker/server.Dockerfile
  command:
    - server
    - --host=0.0.0.0
    - --public-url=${PUBLIC_URL:?the https URL by which machines reach nginx}
    - --log-format=json
  environment:
    GPUPOOL_ADMIN_KEY: ${GPUPOOL_ADMIN_KEY:?a long secret}
    GPUPOOL_DATABASE_URL: postgresql://gpupool:${POSTGRES_PASSWORD:?letters and digits}@postgres/gpupool
    GPUPOOL_NATS_URL: nats://${NATS_TOKEN:?letters and digits}@nats:4222
    FORWARDED_ALLOW_IPS: "*"  # only nginx can reach a replica
    HF_ENDPOINT: ${HF_ENDPOINT:-}
    HF_TOKEN: ${HF_TOKEN:-}
  depends_on:
    postgres: {condition: service_healthy}
    nats: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready?need_model=false')"]
    interval: 10s
    start_period: 30s
  stop_grace_period: 320s  # running answers get 300
  restart: unless-stopped

services:
  replica-1: *replica
  replica-2:
    <<: *replica
    image: gpupool-server-2  # two builds at once may not share a name

  nginx:
    image: nginx:1.28-alpine
    ports: ["${PORT:-443}:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
      - ./tls:/etc/ssl/gpupool:ro
    depends_on:
      replica-1: {condition: service_healthy, restart: true}
      replica-2: {condition: service_healthy, restart: true}
    restart: unless-stopped

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: gpupool
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gpupool]
      interval: 5s
      retries: 12
    restart: unless-stopped

  nats:
    image: nats:2.11-alpine
    command: [--auth, "${NATS_TOKEN}", --http_port, "8222"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
    restart: unless-stopped

volumes:
  database:
