# One image for the coordinator, the worker and the command line. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t plait .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY requirements/runtime.txt /tmp/
RUN python3 -m venv /opt/plait && /opt/plait/bin/pip install -r /tmp/runtime.txt

FROM dependencies AS package
COPY pyproject.toml README.md /source/
COPY shared /source/shared
COPY services /source/services
RUN /opt/plait/bin/pip install --no-deps --no-warn-script-location --root /staged /source

# The dependencies and Plait are separate layers, so a new version of Plait is a small download.
# They belong to the user, so an image built on this one can `pip install` an algorithm as it is.
FROM ${PYTHON_IMAGE}
COPY --chown=10001:10001 --from=dependencies /opt/plait /opt/plait
COPY --chown=10001:10001 --from=package /staged/opt/plait /opt/plait
RUN echo 'plait:x:10001:10001::/tmp:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'plait:x:10001:' >> /etc/group \
    && install -d -o plait -g plait /state \
    && install -d /data
ENV PATH=/opt/plait/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PLAIT_HOST=0.0.0.0 PLAIT_STATE=/state PLAIT_DATA=/data
USER 10001:10001
EXPOSE 8470
ENTRYPOINT ["plait"]
CMD ["--help"]
