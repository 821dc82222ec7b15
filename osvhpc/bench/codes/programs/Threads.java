import java.nio.file.Files;
import java.nio.file.Path;
import java.util.stream.LongStream;

/** Computes in threads, makes garbage, catches a null pointer, and has a child read a file. */
class Threads {
    public static void main(String[] arguments) throws Exception {
        long sum = LongStream.range(0, 20000).parallel().map(n -> Long.toString(n * n).length()).sum();
        try {
            sum += System.getProperty("no such property").length();
        } catch (NullPointerException expected) {
            System.gc();
        }
        Path file = Files.writeString(Files.createTempFile(Path.of("."), "sum", ""), sum + "\n");
        Process child = new ProcessBuilder("cat", file.toString()).start();
        System.out.print(new String(child.getInputStream().readAllBytes()));
        System.exit(child.waitFor());
    }
}
