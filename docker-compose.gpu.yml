# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  latentwatch:
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
