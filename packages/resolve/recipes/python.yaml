name: python
title: Python 3 and its standard library
install: install Python 3, or put it on PATH
historic: [python-2.7, osv.python3x]
require: ["glibc >={version}"]
programs: [python3]
folders:
  standard: ["{prefix}/lib/{file}:os.py", "{prefix}/lib64/{file}:os.py"]
version:
  - file: "{path}"
    find: '^python([0-9]+\.[0-9]+)'
files: ["{standard}"]
plugins: ["{standard}/lib-dynload/*.so"]
# Compiled files would not match their sources' times in an image.
without: [__pycache__, site-packages, test, "config-*", idlelib, tkinter, "_tkinter.*"]
links:  # its names in the historic packages
  /python: "{path}"
  /python3: "{path}"
sets:
  python:
    bootcmd: "{path} $PYTHON_ARGS $MAIN $ARGS"
    env: {PYTHON_ARGS: , MAIN: "-", ARGS: }
default_set: python
