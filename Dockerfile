FROM python:3.14-slim

# Chinese labels in PNG plots need a font, and LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-wqy-microhei libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY core core
COPY api api
COPY worker worker
COPY client client
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster]' \
    && useradd --create-home --uid 1000 heldout \
    && install --directory --owner heldout --mode 700 /data

USER heldout
WORKDIR /home/heldout
RUN python -m heldout_worker.warming
# The containers of a machine share the downloaded backbones.
ENV HELDOUT_HOME=/data HF_HOME=/data/huggingface
VOLUME /data
EXPOSE 8000
CMD ["heldout", "serve", "--host", "0.0.0.0"]
