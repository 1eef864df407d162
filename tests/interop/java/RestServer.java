package org.apache.iceberg.rest; // The adapter's routes and its JSON are private to this package.

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.util.HashMap;
import java.util.Map;
import org.apache.iceberg.catalog.Catalog;
import org.apache.iceberg.rest.HTTPRequest.HTTPMethod;
import org.apache.iceberg.rest.responses.ErrorResponse;

/** Puts Iceberg's own implementation of the REST catalog on a port of the loopback address. */
public final class RestServer {
    private RestServer() {}

    public static int start(Catalog catalog) throws IOException {
        RESTCatalogAdapter adapter = new RESTCatalogAdapter(catalog);
        HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        server.createContext("/", exchange -> {
            try {
                send(exchange, 200, answer(adapter, exchange));
            } catch (Exception error) {
                ErrorResponse.Builder builder = ErrorResponse.builder();
                RESTCatalogAdapter.configureResponseFromException(error, builder);
                ErrorResponse response = builder.build();
                send(exchange, response.code(), response);
            }
        });
        server.start();
        return server.getAddress().getPort();
    }

    private static Object answer(RESTCatalogAdapter adapter, HttpExchange exchange) throws IOException {
        HTTPMethod method = HTTPMethod.valueOf(exchange.getRequestMethod());
        String path = exchange.getRequestURI().getRawPath().substring(1), query = exchange.getRequestURI().getQuery();
        var found = Route.from(method, path);
        Route route = found.first();
        Map<String, String> values = new HashMap<>(found.second());
        for (String pair : query == null ? new String[0] : query.split("&")) {
            values.put(pair.split("=", 2)[0], pair.split("=", 2)[1]);
        }
        Object body = route.requestClass() == null
                ? null
                : RESTObjectMapper.mapper().readValue(exchange.getRequestBody(), route.requestClass());
        HTTPRequest request = ImmutableHTTPRequest.builder()
                .baseUri(URI.create("http://127.0.0.1")).method(method).path(path).body(body).build();
        return adapter.handleRequest(route, values, request, route.responseClass(), headers -> {});
    }

    private static void send(HttpExchange exchange, int status, Object body) throws IOException {
        if (body == null || exchange.getRequestMethod().equals("HEAD")) {
            exchange.sendResponseHeaders(status == 200 ? 204 : status, -1);
        } else {
            byte[] content = RESTObjectMapper.mapper().writeValueAsBytes(body);
            exchange.sendResponseHeaders(status, content.length);
            exchange.getResponseBody().write(content);
        }
        exchange.close();
    }
}
