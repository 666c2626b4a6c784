FROM python:3.12-slim-trixie

# PyGraphviz's wheel links to these libraries, and Graphviz measures its labels with a font.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        libexpat1 libglib2.0-0t64 libx11-6 libxext6 libxrender1 fontconfig-config fonts-dejavu-core \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 gradwire && install -d -o gradwire /data
COPY pyproject.toml README.md /src/
COPY engine /src/engine
COPY server /src/server
COPY client /src/client
ARG EXTRAS=""
RUN pip install --no-cache-dir "/src${EXTRAS}"

USER gradwire
# This compiles the kernels into the user's cache.
# On another kind of processor, the first start compiles them again.
RUN python -c "import gradwire, gradwire_engine.solvers.sampling.sampler, gradwire_engine.solvers.search.fitter; gradwire.connect()"
# Without this file, a Ray head asks cloud metadata services where it is, even with its usage reporting off.
RUN echo "{}" > /home/gradwire/ray_bootstrap_config.yaml

# A server refuses to start without GRADWIRE_API_KEYS, unless GRADWIRE_INSECURE is set.
ENV GRADWIRE_HOST=0.0.0.0 GRADWIRE_DATA=/data
VOLUME /data
EXPOSE 8000
CMD ["gradwire", "serve"]
