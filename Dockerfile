FROM python:3.12-slim

# Such as [redis], or [torch,redis].
ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source${EXTRAS}" \
    && useradd --create-home lastword \
    && install -d -o lastword /data

USER lastword
ENV HF_HOME=/data/huggingface LASTWORD_CACHE_DIR=/data/lastword LASTWORD_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["lastword", "serve"]
