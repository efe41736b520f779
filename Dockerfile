# The server, with every kernel compiled. docs/platforms.md says how to run it.
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir -e ".[release]" && python -m tools.wheels "$(uname -m)"
RUN python -m venv /opt/manylane \
    && /opt/manylane/bin/pip install --no-cache-dir "$(echo dist/*.whl)[grpc,otel]"

FROM python:3.11-slim
COPY --from=build /opt/manylane /opt/manylane
ENV PATH=/opt/manylane/bin:$PATH HOME=/tmp
USER 10001:10001
# Only what a memory budget evicts is written, and it should go to a disk.
VOLUME /tmp
EXPOSE 8000
ENTRYPOINT ["manylane", "serve", "/models", "--host", "0.0.0.0"]
