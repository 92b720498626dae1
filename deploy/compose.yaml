# Two replicas behind nginx, at http://localhost:8080/diffloom/. docs/serving.md has the steps.
x-replica: &replica
  image: diffloom:cpu
  build: {context: .., dockerfile: deploy/Dockerfile.cpu}
  # For NVIDIA GPUs, use diffloom:cuda and Dockerfile.cuda, and give each replica a GPU of its own:
  # deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}
  command:
    - --config=/config/models.yaml
    - --keys=/secrets/keys.txt
    - --root-path=/diffloom
    - --files=/files
    - --log-format=json
  environment:
    FORWARDED_ALLOW_IPS: "*" # Only nginx can reach the replicas.
    DIFFLOOM_METRICS_KEY:
    HF_TOKEN:
  volumes:
    - ./models.yaml:/config/models.yaml:ro
    - ./secrets:/secrets:ro # The folder, since an editor replaces the file itself.
    - ./loras:/loras:ro
    - cache:/cache
    - files:/files
  stop_grace_period: 10m
  restart: unless-stopped

services:
  first: *replica
  second: *replica
  proxy:
    image: nginx:stable
    ports: ["8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      first: {condition: service_healthy}
      second: {condition: service_healthy}
    restart: unless-stopped

volumes:
  cache:
  files:
