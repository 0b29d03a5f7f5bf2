# kvserver, and its parts as libraries that tests can link.
