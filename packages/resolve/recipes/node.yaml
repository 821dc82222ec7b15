name: node
title: Node.js
install: install Node.js (Debian's nodejs), or put it on PATH
historic: ["node-[0-9]*", osv-node]
require: ["glibc >={version}"]
programs: [node, nodejs]
version:
  - file: "{path}"
    find: '/download/release/v([0-9.]+)/'
  - file: /var/lib/dpkg/status
    find: 'Package: nodejs\nStatus: install ok installed\n(?:.+\n)*?Version: (?:[0-9]+:)?([0-9.]+)'
# Debian's build loads these parts of itself from files.
files:
  - "{prefix}/share/nodejs/acorn*"
  - "{prefix}/share/nodejs/cjs-module-lexer"
  - "{prefix}/share/nodejs/minimatch"
  - "{prefix}/share/nodejs/undici"
links:  # its names in the historic packages and images
  /node: "{path}"
  /libnode.so: "{path}"
sets:
  node:
    bootcmd: "{path} $NODE_ARGS $MAIN $ARGS"
    env: {NODE_ARGS: , MAIN: , ARGS: }
