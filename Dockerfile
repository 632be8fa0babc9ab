FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/sluiceway UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
# The dependencies get a layer of their own, which a change to the code leaves as it is.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --extra postgres --no-install-project
COPY . .
RUN uv sync --locked --no-dev --extra postgres --no-editable

FROM python:3.12-slim
COPY --from=build /opt/sluiceway /opt/sluiceway
ENV PATH=/opt/sluiceway/bin:$PATH
RUN useradd --uid 10001 --create-home --home-dir /site sluiceway
USER 10001
# Mount the folder that holds sluiceway.yaml here.
WORKDIR /site
EXPOSE 8400
HEALTHCHECK --start-period=10s CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8400/readyz', timeout=3)"]
ENTRYPOINT ["sluiceway"]
CMD ["serve", "--host", "0.0.0.0"]
