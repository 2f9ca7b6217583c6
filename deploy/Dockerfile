# One image for the coordinator, the worker and the command line. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t plait .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

# The environment belongs to the user, so an image built on this one can `pip install` an algorithm.
FROM ${PYTHON_IMAGE} AS dependencies
RUN echo 'plait:x:10001:10001::/tmp:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'plait:x:10001:' >> /etc/group \
    && install -d -o plait -g plait /opt/plait /state \
    && install -d /data
USER 10001:10001
ENV PATH=/opt/plait/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY --chown=10001:10001 requirements/runtime.txt /opt/plait/pins.txt
RUN python3 -m venv /opt/plait && pip install -r /opt/plait/pins.txt

FROM dependencies AS package
COPY --chown=10001:10001 . /tmp/source
RUN pip install --no-deps --no-warn-script-location --root /tmp/staged /tmp/source

# Plait is a layer of its own, so a new version is a small download.
FROM dependencies
COPY --chown=10001:10001 --from=package /tmp/staged/opt/plait /opt/plait
COPY --chown=10001:10001 deploy/enrol.py /opt/plait/
# Fill Numba's cache, so that a container's first graph embedding or trees need not compile.
RUN python -c 'from plait.algorithms.graph_embedding.kernel import warm_up; warm_up()' \
    && python -c 'from plait.algorithms.trees.warm_up import warm_up; warm_up()'
ENV PLAIT_HOST=0.0.0.0 PLAIT_STATE=/state XDG_STATE_HOME=/state PLAIT_DATA=/data
EXPOSE 8470
ENTRYPOINT ["plait"]
CMD ["--help"]
