#!/usr/bin/env bash
# Builds the image, and runs the four commands in it on the CPU, as a user with no name. Arguments go to the build.
# Without a Docker engine it uses buildah, as root, on a Debian from debootstrap in place of the Python base image.
set -euo pipefail
cd "$(dirname "$0")/.."

image=wsipipe-check user=12345:12345
scratch=$(mktemp -d)
commands='
python -c "import timm, torch; torch.save(timm.create_model(\"test_resnet\").state_dict(), \"w.pt\")"
python -c "import wsipipe.encoders.transformers_models"
wsipipe demo --folder made --encoder test_resnet --weights w.pt >/dev/null
wsipipe tile made/slides
wsipipe extract --encoder test_resnet --weights w.pt $(command -v g++ >/dev/null && echo --compile)
wsipipe train --labels made/labels.csv
wsipipe heatmap "$(ls made/slides/* | head -1)"
test -s wsipipe-out/heatmaps/abmil/*.png
echo "Passed, as user $(id -u), with $(du -shx /opt/wsipipe | cut -f1) of Python packages."
'

if docker info >/dev/null 2>&1; then
    trap 'rm -rf "$scratch"' EXIT
    docker build --tag $image "$@" .
    docker run --rm --network none --user $user --entrypoint bash $image -ec "$commands"
    exit
fi

export BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$scratch/images" --runroot "$scratch/run")
trap '"${buildah[@]}" rm --all >/dev/null; "${buildah[@]}" rmi --all --force >/dev/null; umount "$scratch"/images/* 2>/dev/null || true; rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
debootstrap --variant=minbase --include=python3-venv,python3-dev,ca-certificates bookworm "$scratch/debian" >/dev/null
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$base" "$scratch/debian" /
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin "$base"
"${buildah[@]}" commit --quiet --rm "$base" debian-base
"${buildah[@]}" build --pull=never --build-arg BASE=debian-base --tag $image "$@" .
"${buildah[@]}" images $image
"${buildah[@]}" run --user $user "$("${buildah[@]}" from --pull=never $image)" bash -ec "$commands"
