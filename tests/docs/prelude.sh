# What the shell examples of the documents need, to run against the test's service.
set -euo pipefail

curl() {
    command curl --fail-with-body --noproxy '*' ${HELDOUT_TOKEN:+--oauth2-bearer $HELDOUT_TOKEN} "$@"
}

heldout() {
    if [[ $1 == run && $2 != *.json && $2 != *.yaml && -n $DEFAULT_STUDIES ]]; then
        set -- "$@" --set "studies=$DEFAULT_STUDIES"
    fi
    command heldout "$@"
}

create_student_token() {
    heldout token create student01
}

get_latest_id() {
    curl -s "$HELDOUT_URL/v1/$1?limit=1" | jq -r '.items[0].id'
}

get_untested_run_id() {
    local run_url="$HELDOUT_URL/v1/runs/$(get_latest_id runs)"
    if curl -s "$run_url/test-evaluation" > /dev/null; then
        curl -s "$run_url" | jq .spec > repeated.json
        heldout run repeated.json > /dev/null
    fi
    get_latest_id runs
}

get_model_id() {
    curl -s "$HELDOUT_URL/v1/runs/$(get_latest_id runs)/digest" | jq -r ".leaders[$1].model_id"
}
