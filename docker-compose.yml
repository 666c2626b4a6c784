services:
  gradwire:
    build: .
    ports:
      # Loopback only: the server has no authentication.
      - "127.0.0.1:${GRADWIRE_PORT:-8000}:8000"
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/healthz', timeout=3)"]
      interval: 10s
      timeout: 5s
      start_period: 60s
