import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hive.conf.HiveConf;
import org.apache.hadoop.hive.metastore.HiveMetaStore;
import org.apache.hadoop.hive.metastore.RetryingHMSHandler;
import org.apache.hadoop.hive.metastore.TSetIpAddressProcessor;
import org.apache.hadoop.hive.metastore.txn.TxnDbUtil;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.Schema;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.GenericRecord;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.data.parquet.GenericParquetWriter;
import org.apache.iceberg.deletes.EqualityDeleteWriter;
import org.apache.iceberg.parquet.Parquet;
import org.apache.iceberg.rest.RestServer;
import org.apache.iceberg.spark.Spark3Util;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.functions;
import org.apache.thrift.server.TThreadPoolServer;
import org.apache.thrift.transport.TServerSocket;

/**
 * Spark with Iceberg, Delta and Hudi, a Hive metastore and a REST catalog, all in the folder that is its argument.
 * It reports the two addresses. Then it answers each line of its input with the rows as JSON, or with an error.
 */
public final class LakeEngines {
    private static final String TIME = "yyyy-MM-dd HH:mm:ss.SSSSSS";
    private static final Map<String, String> AS_JSON =
            Map.of("ignoreNullFields", "false", "timestampFormat", TIME, "timestampNTZFormat", TIME);

    /** Hive's own launcher would listen on every interface. */
    private static String startMetastore(String folder) throws Exception {
        System.setProperty("javax.jdo.option.ConnectionURL", "jdbc:derby:memory:metastore;create=true");
        System.setProperty("datanucleus.schema.autoCreateAll", "true");
        System.setProperty("hive.metastore.schema.verification", "false");
        System.setProperty("hive.metastore.warehouse.dir", "file:" + folder + "/hms");
        System.setProperty("hive.exec.scratchdir", folder + "/scratch");
        HiveConf conf = new HiveConf();
        TxnDbUtil.prepDb(conf); // Iceberg's commits take locks.
        var handler = RetryingHMSHandler.getProxy(conf, new HiveMetaStore.HMSHandler("lake", conf, false), false);
        TServerSocket socket = new TServerSocket(new InetSocketAddress("127.0.0.1", 0));
        var options = new TThreadPoolServer.Args(socket).processor(new TSetIpAddressProcessor<>(handler));
        new Thread(new TThreadPoolServer(options)::serve).start();
        return "thrift://127.0.0.1:" + socket.getServerSocket().getLocalPort();
    }

    private static String startRestCatalog(String folder) throws Exception {
        var properties = Map.of("type", "jdbc", "uri", "jdbc:sqlite:" + folder + "/rest.db",
                "warehouse", "file:" + folder + "/rest");
        var catalog = CatalogUtil.buildIcebergCatalog("rest", properties, new Configuration());
        return "http://127.0.0.1:" + RestServer.start(catalog);
    }

    /** Hudi's parser takes over AS OF and CALL, so it has a session to itself. */
    @SuppressWarnings("unchecked")
    private static SparkSession session(String folder, String metastore, String catalog, String... extensions)
            throws Exception {
        SparkSession.clearActiveSession();
        SparkSession.clearDefaultSession();
        SparkSession.Builder builder = SparkSession.builder().master("local[2]").enableHiveSupport()
                .config("spark.ui.enabled", false).config("spark.log.level", "ERROR")
                .config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
                .config("spark.serializer", "org.apache.spark.serializer.KryoSerializer")
                .config("spark.sql.shuffle.partitions", 1).config("spark.default.parallelism", 1)
                .config("spark.sql.codegen.wholeStage", false).config("spark.sql.adaptive.enabled", false)
                .config("spark.sql.warehouse.dir", "file:" + folder + "/hms")
                .config("spark.hadoop.hive.metastore.uris", metastore)
                .config("spark.sql.catalog.spark_catalog", catalog);
        for (String name : extensions) {
            builder.withExtensions((scala.Function1) Class.forName(name).getConstructor().newInstance());
        }
        return builder.getOrCreate();
    }

    /** Spark writes no equality deletes. These are by the query's columns, in a table without partitions. */
    private static void deleteEqual(SparkSession spark, String name, Dataset<Row> keys) throws Exception {
        Table table = Spark3Util.loadIcebergTable(spark, name);
        Schema schema = table.schema().select(keys.columns());
        var file = table.io().newOutputFile(table.location() + "/data/" + UUID.randomUUID() + ".parquet");
        EqualityDeleteWriter<Record> writer = Parquet.writeDeletes(file).forTable(table).rowSchema(schema)
                .createWriterFunc(GenericParquetWriter::create)
                .equalityFieldIds(schema.columns().stream().map(each -> each.fieldId()).toList())
                .buildEqualityWriter();
        try (writer) {
            for (Row row : keys.collectAsList()) {
                Record key = GenericRecord.create(schema);
                List.of(keys.columns()).forEach(column -> key.setField(column, row.getAs(column)));
                writer.write(key);
            }
        }
        table.newRowDelta().addDeletes(writer.toDeleteFile()).commit();
    }

    private static List<String> answer(SparkSession spark, String statement) throws Exception {
        SparkSession.setActiveSession(spark);
        if (statement.startsWith("DELETE EQUAL ")) {
            String[] words = statement.split(" ", 4);
            deleteEqual(spark, words[2], spark.sql(words[3]));
            return List.of();
        }
        Dataset<Row> rows = spark.sql(statement);
        if (rows.columns().length == 0) {
            return List.of();
        }
        return rows.select(functions.to_json(functions.struct("*"), AS_JSON)).as(Encoders.STRING()).collectAsList();
    }

    public static void main(String[] arguments) throws Exception {
        String folder = arguments[0], metastore = startMetastore(folder);
        Map<String, SparkSession> sessions = Map.of(
                "spark", session(folder, metastore, "org.apache.spark.sql.delta.catalog.DeltaCatalog",
                        "io.delta.sql.DeltaSparkSessionExtension",
                        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"),
                "hudi", session(folder, metastore, "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
                        "org.apache.spark.sql.hudi.HoodieSparkSessionExtension"));
        Shoal.report(metastore, startRestCatalog(folder));
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] request = line.split("\t", 2);
            try {
                Shoal.report("rows", answer(sessions.get(request[0]), request[1]));
            } catch (Exception | LinkageError error) {
                error.printStackTrace();
                Shoal.report("error", error);
            }
        }
        System.exit(0);
    }
}
