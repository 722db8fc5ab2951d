#!/bin/sh
# Prints the share of the cases that pass. The solution runs as nobody, who can't read the answers.
chmod 700 /opt/tests
passed=0 total=0
while IFS='|' read -r title expected; do
    total=$((total + 1))
    got=$(setpriv --reuid=65534 --regid=65534 --clear-groups timeout 10 \
        python3 -B -c 'import sys, slug; print(slug.slug(sys.argv[1]))' "$title" </dev/null)
    [ "$got" != "$expected" ] || passed=$((passed + 1))
done </opt/tests/cases.txt
awk "BEGIN { print $passed / $total }"
