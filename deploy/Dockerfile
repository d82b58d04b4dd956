# From the top of the checkout:
#   docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile --tag NAME .
FROM node:24-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends clang-16 llvm-16 cmake libbpf-dev
WORKDIR /src
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY . .
RUN scripts/build && node deploy/image/build.js --root /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["veer"]
CMD ["--help"]
