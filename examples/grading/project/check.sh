#!/bin/sh
[ "$(python3 -c 'from slug import slug; print(slug("Two Words"))')" = two-words ] && echo ok
