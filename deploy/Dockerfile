# From the root of the checkout: docker build -f deploy/Dockerfile -t profiler-agent:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path profiler-agent --root /out

# The C library, time zones and certificate authorities, and no shell.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /out/bin/profiler-agent /usr/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/profiler-agent/
EXPOSE 9747
ENTRYPOINT ["/usr/bin/profiler-agent"]
CMD ["run"]
