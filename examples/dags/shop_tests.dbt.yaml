project: analytics/shop
description: Runs the tests again, in one pod.
tests: only
pack: all
operator_args: {retries: 1, timeout: 10m}
