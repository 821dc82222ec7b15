name: java
title: Java
install: install a Java runtime (Debian's default-jre-headless), or set JAVA_HOME
historic:
  - openjdk7
  - openjdk8-zulu-*
  - osv.openjdk*
  - osv.run-java
  - osv-openjdk*
require: ["glibc >={version}"]
search: ["{JAVA_HOME}/bin"]
programs: [java]
version:
  - file: "{prefix}/release"
    find: 'JAVA_VERSION="([0-9][0-9._]*)'
  - file: "{prefix}/../release"  # Java 8 keeps its runtime in jre/
    find: 'JAVA_VERSION="([0-9][0-9._]*)'
files: ["{prefix}/lib", "{prefix}/conf", "{prefix}/release"]
plugins: ["{prefix}/lib/**/*.so"]
# Sources, and what only a screen or a sound card needs.
without: [src.zip, ct.sym, libawt_xawt.so, libjawt.so, libjsound.so, libsplashscreen.so]
links:
  /java.so: "{path}"  # its name in the historic packages
sets:
  java:
    bootcmd: "{path} -Xms$XMS -Xmx$XMX -cp $CLASSPATH $JVM_ARGS $MAIN $ARGS"
    env: {XMS: 512m, XMX: 512m, CLASSPATH: /, JVM_ARGS: , MAIN: , ARGS: }
