# The guest runtime does the work, so the package holds no files.
name: rest
title: REST server
historic: [osv.httpserver-api, osv.httpserver]
features: [rest]
