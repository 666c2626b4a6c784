services:
  gradwire:
    build: .
    environment:
      GRADWIRE_API_KEYS: ${GRADWIRE_API_KEYS:-}
      # It listens on all of the container's addresses, but the port is published on loopback alone.
      # Before you publish it more widely, set keys and remove this line.
      GRADWIRE_INSECURE: "true"
    ports:
      - "127.0.0.1:${GRADWIRE_PORT:-8000}:8000"
    volumes:
      - data:/data
    stop_grace_period: 60s
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz', timeout=3)"]
      interval: 10s
      timeout: 5s
      start_period: 60s

volumes:
  data:
