x-heldout: &heldout
  build: .
  init: true
  restart: unless-stopped
  environment:
    HELDOUT_BROKER_URL: redis://redis:6379/0
    HELDOUT_LOG_FORMAT: json
    HELDOUT_LOG_LEVEL: info
    # Empty, unless the .env file for the `cluster` profile sets them. See docs/deployment.md.
    HELDOUT_DATABASE_URL: ${HELDOUT_DATABASE_URL:-}
    HELDOUT_ARTIFACTS_URL: ${HELDOUT_ARTIFACTS_URL:-}
    HELDOUT_CORES: ${HELDOUT_CORES:-}
    HELDOUT_BACKBONES: ${HELDOUT_BACKBONES:-}
    AWS_ENDPOINT_URL: ${S3_URL:-}
    AWS_ACCESS_KEY_ID: heldout
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-}
    AWS_EC2_METADATA_DISABLED: "true"
  volumes:
    # A named volume, since SQLite's write-ahead log is unsafe on Docker Desktop's bind mounts.
    - home:/data
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *heldout
    # Every call needs a token: docker compose exec api heldout token create NAME --admin
    command: ["heldout", "api", "--host", "0.0.0.0", "--port", "8000"]
    ports:
      - "${API_ADDRESS:-127.0.0.1}:8000:8000"
    healthcheck:
      test: ["CMD", "python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/health').raise_for_status()"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *heldout
    command: ["heldout", "worker", "--queue", "cpu"]

  gpu-worker:
    <<: *heldout
    profiles: ["gpu"]
    command: ["heldout", "worker", "--queue", "gpu"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: ["gpu"]

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: ["redis-server", "--appendonly", "yes"]
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s

  postgres:
    image: postgres:15-alpine
    profiles: ["cluster"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: heldout
      # The image refuses to create a database without one.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    ports:
      - "${STORES_ADDRESS:-127.0.0.1}:5432:5432"
    volumes:
      - postgres:/var/lib/postgresql/data

  s3:
    image: chrislusf/seaweedfs:4.55
    profiles: ["cluster"]
    init: true
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: heldout
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-}
    # Without a secret, the S3 port accepts any request. Without a signing key, so does the gRPC
    # port that opens beside it. Only this process needs that key, so each start draws a new one.
    # The other servers have no authentication, and stay on the container's loopback.
    entrypoint:
      - sh
      - -ec
      - |
        : "$${AWS_SECRET_ACCESS_KEY:?Set S3_SECRET in .env}"
        WEED_JWT_FILER_SIGNING_KEY=$$(head -c 32 /dev/urandom | base64)
        export WEED_JWT_FILER_SIGNING_KEY="$${WEED_JWT_FILER_SIGNING_KEY:?}"
        exec weed "$$@"
      - sh
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.port.lance=0
    ports:
      - "${STORES_ADDRESS:-127.0.0.1}:8333:8333"
    volumes:
      - s3:/data

volumes:
  home:
  postgres:
  s3:
  redis:
