FROM plait
COPY . /tmp/ridge
RUN pip install /tmp/ridge
