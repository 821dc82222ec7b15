name: spark
title: Apache Spark
install: unpack Apache Spark, or install PyPI's pyspark, and set SPARK_HOME to its folder
historic: ["apache.spark-*"]
require: ["java >={version}"]
folders:
  spark: ["{SPARK_HOME}:bin/spark-class", "/opt/spark:bin/spark-class"]
version:
  - file: "{spark}/RELEASE"
    find: 'Spark ([0-9][0-9.]*)'
  - file: "{spark}/version.py"  # pyspark
    find: '__version__[^=]*= ?.([0-9][0-9.]*)'
files: ["{spark}/jars", "{spark}/conf"]
links:  # where the historic package kept them
  /jars: "{spark}/jars"
  /conf: "{spark}/conf"
sets:
  master:
    bootcmd: >-
      /java.so -Xms$XMS -Xmx$XMX -cp /conf:/jars/* org.apache.spark.deploy.master.Master
      --host $HOST --port $PORT --webui-port $UIPORT
    env: {XMS: 512m, XMX: 512m, HOST: 0.0.0.0, PORT: 7077, UIPORT: 8080}
  worker:
    bootcmd: /java.so -Xms$XMS -Xmx$XMX -cp /conf:/jars/* org.apache.spark.deploy.worker.Worker $MASTER
    env: {XMS: 512m, XMX: 512m, MASTER: "localhost:7077"}
default_set: worker
