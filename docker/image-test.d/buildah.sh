# image-test's runner where there is no engine: a chroot, in a network namespace of its own.
# buildah runs only what it is told to, so the entry point, the health check and the stop signal
# are read from the image.

export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
[[ $EUID == 0 ]] || fail "no Docker engine runs here, and doing without one needs root"
for tool in buildah podman mmdebstrap ip pgrep; do
  command -v "$tool" >/dev/null || fail "no Docker engine runs here, and $tool is not installed"
done

build() {
  local root folder base=${BASE_IMAGE:-localhost/replaysvc-base:bookworm}
  if [[ -z ${BASE_IMAGE:-} ]] && ! podman image exists "$base"; then
    mmdebstrap --variant=apt bookworm "$scratch/base.tar"
    podman import "$scratch/base.tar" "$base"
  fi
  # The OCI format has no health check.
  buildah bud --format docker --build-arg "BASE_IMAGE=$base" "${build_flags[@]}" .
  buildah from --name "$name" "$image" >/dev/null
  root=$(buildah mount "$name")
  cp -a "$root/tmp" "$scratch"
  ip netns add "$name"
  ip -n "$name" link set lo up
  run=(ip netns exec "$name" buildah run "${settings[@]}")
  # buildah has no read-only flag, so each folder is mounted read-only over itself. That leaves
  # / and /run, which only root can write to.
  touch "$root"/etc/{hosts,hostname,resolv.conf,replaysvc/replay.yaml}
  for folder in $(find "$root" -mindepth 1 -maxdepth 1 -type d -printf '%f '); do
    case $folder in
      dev | proc | run | sys) ;;
      # buildah keeps the image's own volume between runs. Given a second, it picks one at random.
      data) ;;
      tmp) run+=(--volume "$scratch/tmp:/tmp") ;;
      *) run+=(--volume "$root/$folder:/$folder:ro") ;;
    esac
  done
  run+=(--volume "$config:/etc/replaysvc/replay.yaml:ro" "$name" --)
}

declared() { buildah inspect --type image --format "{{with .Docker.Config}}$1{{end}}" "$image"; }

image_bytes() { podman image inspect --format '{{.Size}}' "$image"; }

in_image() { "${run[@]}" "$@"; }

outside() { ip netns exec "$name" "$@"; }

start_server() {
  local command
  read -ra command <<<"$(declared '{{range .Entrypoint}}{{.}} {{end}}{{range .Cmd}}{{.}} {{end}}')"
  "${run[@]}" "${command[@]}" &>"$scratch/log" &
  runner=$!
}

# A server that listened on 127.0.0.1 alone would refuse this address.
server_address() { echo 127.0.0.2:8000; }

server_log() { cat "$scratch/log"; }

is_healthy() { in_image "$(declared '{{index .Healthcheck.Test 1}}')" &>/dev/null; }

# As an engine does, this signals the entry point alone: the runner's first descendant that is not
# buildah's own.
stop_server() {
  local process=$runner
  while [[ $(<"/proc/$process/cmdline" tr '\0' ' ') == buildah* ]]; do
    process=$(pgrep --oldest --parent "$process")
  done
  kill -s "$(declared '{{.StopSignal}}')" "$process"
  timeout 120 tail --pid "$process" -f /dev/null && wait "$runner"
}

clean_up() {
  ip netns pids "$name" 2>/dev/null | xargs --no-run-if-empty kill -KILL || true
  ip netns delete "$name" 2>/dev/null || true
  buildah rm "$name" &>/dev/null || true
}
