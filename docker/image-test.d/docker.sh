# image-test's runner where there is a Docker engine.

run_flags=(
  --platform linux/amd64 --read-only --tmpfs /tmp --cap-drop ALL "${settings[@]}"
  --volume "$name:/data" --volume "$config:/etc/replaysvc/replay.yaml:ro"
)

build() {
  docker build --platform linux/amd64 "${build_flags[@]}" \
    ${BASE_IMAGE:+--build-arg "BASE_IMAGE=$BASE_IMAGE"} .
}

image_bytes() { docker image inspect --format '{{.Size}}' "$image"; }

in_image() { docker run --rm "${run_flags[@]}" --entrypoint "$1" "$image" "${@:2}"; }

outside() { "$@"; }

start_server() {
  docker rm --force "$name" &>/dev/null || true
  docker run --detach --name "$name" "${run_flags[@]}" --publish 127.0.0.1::8000 "$image" >/dev/null
}

server_address() { docker port "$name" 8000; }

server_log() { docker logs "$name" 2>&1; }

is_healthy() { [[ $(docker inspect --format '{{.State.Health.Status}}' "$name") == healthy ]]; }

stop_server() {
  docker stop -t 120 "$name" >/dev/null
  [[ $(docker wait "$name") == 0 ]]
}

clean_up() {
  docker rm --force "$name" &>/dev/null || true
  docker volume rm --force "$name" >/dev/null
}
