# The server, with no torch. From the repository's root: docker build -f docker/server.Dockerfile -t gpupool-server .
FROM python:3.11-slim
RUN --mount=target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[scale]" \
    && useradd --uid 1000 --home-dir /data --create-home gpupool

# With this, the data folder is /data/gpupool.
ENV XDG_DATA_HOME=/data
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["gpupool"]
CMD ["server", "--host", "0.0.0.0"]
