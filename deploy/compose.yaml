# Two nodes of one key server, on PostgreSQL. See docs/guides/containers.md.
name: ska

x-node: &node
  # Built from the Containerfile. An image of this name in a registry would be a stranger's.
  image: ska-server
  pull_policy: never
  restart: unless-stopped
  # `ska serve` takes up to 10 seconds to answer what is under way.
  stop_grace_period: 15s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    core: 0
    nofile: 65536
  depends_on:
    database:
      condition: service_healthy
  volumes:
    - server:/var/lib/ska-server
    - vault:/etc/ska:ro
    - socket:/run/postgresql

services:
  a:
    <<: *node
    ports: ["8443:8443"]

  b:
    <<: *node
    ports: ["8444:8443"]

  # For `compose run`. It alone has the authority's key, which is in its home.
  operator:
    <<: *node
    profiles: [operator]
    command: [--help]
    restart: "no"
    network_mode: none
    healthcheck:
      disable: true
    volumes:
      - server:/var/lib/ska-server
      - vault:/etc/ska
      - socket:/run/postgresql
      - authority:/home/ska

  # It has no network, so only those who mount its socket reach it, and it needs no password.
  database:
    image: postgres:15
    restart: unless-stopped
    network_mode: none
    environment:
      POSTGRES_USER: ska
      POSTGRES_HOST_AUTH_METHOD: trust
    healthcheck:
      # While the image sets itself up, a passing server answers on the socket, but not on TCP.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, ska]
      interval: 5s
      start_period: 60s
    volumes:
      - database:/var/lib/postgresql/data
      - socket:/run/postgresql

volumes:
  authority:
  database:
  server:
  socket:
  vault:
