# The three secrets have no defaults. To make them:
#   for name in REDIS_PASSWORD LATENTWATCH_API_TOKEN LATENTWATCH_ADMIN_TOKEN; do
#     echo "$name=$(openssl rand -hex 24)"; done > .env
name: latentwatch

services:
  latentwatch:
    build:
      context: .
      target: cpu
    command: ["serve", "/models/${MODEL:-pumps.onnx}"]
    environment:
      LATENTWATCH_REDIS_URL: redis://default:${REDIS_PASSWORD:?see the top of docker-compose.yml}@redis:6379
      LATENTWATCH_API_TOKEN: ${LATENTWATCH_API_TOKEN:?see the top of docker-compose.yml}
      LATENTWATCH_ADMIN_TOKEN: ${LATENTWATCH_ADMIN_TOKEN:?see the top of docker-compose.yml}
    volumes:
      - ./models:/models:ro
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      redis:
        condition: service_healthy
    stop_grace_period: 20s
    restart: unless-stopped

  redis:
    image: valkey/valkey:9
    command: >-
      valkey-server --requirepass ${REDIS_PASSWORD} --save ""
      --appendonly yes --appendfsync always --auto-aof-rewrite-min-size 512mb
      --maxmemory 1gb --maxmemory-policy noeviction --proto-max-bulk-len 64mb
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      test: ["CMD-SHELL", "valkey-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

volumes:
  redis:
  prometheus:
